"""Finding attention however it is spelled, for the native engine and for a GPU."""
