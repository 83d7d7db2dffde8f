//go:build !linux

package fsgroup

import "io/fs"

func groupOf(fs.FileInfo) int { return None }
