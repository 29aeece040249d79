"""What each operator means: its kernel and its fake. Importing a module registers its operators."""
