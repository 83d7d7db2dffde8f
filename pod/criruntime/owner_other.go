//go:build !linux

package criruntime

func markOwner(string, string)          {}
func hasOtherOwner(string, string) bool { return false }
