package statefile

// syncDir does nothing: Windows can't flush a directory that is open for reading.
func syncDir(string) error { return nil }
