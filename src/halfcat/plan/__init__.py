"""Shape rules and the copy table. Knows no host and no device."""
