//go:build !linux

package source

import "os"

// hasWriter has no way to know on this system.
func hasWriter(*os.File) bool { return false }
