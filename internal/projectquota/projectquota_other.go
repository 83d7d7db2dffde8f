//go:build !linux

package projectquota

import "errors"

// Assign needs Linux.
func Assign(string) error { return errors.ErrUnsupported }

// Of needs Linux.
func Of(string) (Usage, bool) { return Usage{}, false }
