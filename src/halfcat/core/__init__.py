"""Shape rules and the copy table. Knows no backend and no device."""
