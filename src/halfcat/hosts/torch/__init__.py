"""torch as a host. Imported only once the program has passed a tensor."""
