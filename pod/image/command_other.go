//go:build !unix

package image

import "os/exec"

// cancelAsGroup does nothing where there are no process groups.
func cancelAsGroup(*exec.Cmd) {}
