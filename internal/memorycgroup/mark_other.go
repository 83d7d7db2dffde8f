//go:build !linux

package memorycgroup

// Mark is empty where there are no cgroups.
func Mark(string) (string, error) { return "", nil }

// SetMark does nothing where there are no cgroups.
func SetMark(string, string) error { return nil }
