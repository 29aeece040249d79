"""Which sizes of the inputs vary, how they are related, and what a trace assumed about them."""
