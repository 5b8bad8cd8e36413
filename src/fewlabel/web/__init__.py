"""The labelling page: a Flask application, and the server that keeps it to this machine."""
