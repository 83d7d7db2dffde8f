package writable

// access finds nothing, because only trying would tell.
func access(string) error { return nil }
