"""The labelling session, its page, and the server that keeps it to this machine."""
