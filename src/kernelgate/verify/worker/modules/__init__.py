"""A folder for `sys.path`, through which any process can import the files that are being verified."""
