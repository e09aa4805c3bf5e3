"""A web page for the airline's service desk."""
