"""The operations that the dispatcher routes: for each, its builtin, its checks, its fallback and gradient."""
