"""The only modules that may use another library's private API, so that an upgrade has one file to check."""
