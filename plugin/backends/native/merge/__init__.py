"""Whether requests may run as one batch, and how they are then joined and cut apart."""
