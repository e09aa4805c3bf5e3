"""turnlog: however a turn ends, the session is whole and true."""
