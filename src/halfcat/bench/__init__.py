"""``halfcat bench``: times the public calls beside their peers, interleaved, with results checked."""
