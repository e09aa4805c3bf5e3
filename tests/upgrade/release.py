"""The commit of the last release, whose data and programs must keep working."""

RELEASE = "c7425e5"
