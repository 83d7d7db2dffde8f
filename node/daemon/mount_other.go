//go:build !linux

package daemon

import (
	"errors"
	"fmt"
)

func shareMounts(string) error { return fmt.Errorf("sharing mounts: %w", errors.ErrUnsupported) }
