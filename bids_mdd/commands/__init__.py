"""What each command does: the only layer that joins the others."""
