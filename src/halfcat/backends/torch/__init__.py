"""torch as a backend. Imported only once the program has passed a tensor."""
