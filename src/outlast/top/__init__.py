"""`outlast top`. The screen (`app`) is drawn where the user sits, from pictures made where the run lives (`viewer`)."""
