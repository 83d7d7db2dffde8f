package statefile

// SyncDir does nothing: Windows can't flush a directory that is open for reading.
func SyncDir(string) error { return nil }
