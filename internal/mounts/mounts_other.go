//go:build !linux

package mounts

import "errors"

// Bind fails.
func Bind(string, string) error { return errors.ErrUnsupported }

// HoldDevice fails.
func HoldDevice(string, string) error { return errors.ErrUnsupported }

// IsPoint reports false.
func IsPoint(string) (bool, error) { return false, nil }

// UnmountAll does nothing.
func UnmountAll(string) error { return nil }

// ReleaseDevice does nothing.
func ReleaseDevice(string) error { return nil }
