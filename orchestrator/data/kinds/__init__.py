"""What each kind of data needs in order to be read and encoded."""
