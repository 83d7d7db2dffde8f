//go:build e2e

// Package dra tests Dynamic Resource Allocation, from a driver's socket to a device in a container.
package dra

import (
	"fmt"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/nodekit/nodekit/test/testbed"
)

// TestMain doubles as the test driver's, which needs a process of its own to be killed in.
func TestMain(m *testing.M) {
	if config := os.Getenv(driverVar); config != "" {
		if err := runPlugin(config); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	testbed.Main(m)
}

// differs returns nil if the values are equal. Nil and empty are.
func differs[T any](got, want T) error {
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		return fmt.Errorf("(-want +got):\n%s", diff)
	}
	return nil
}

// equal, unlike check.Equal, takes nil and empty for the same.
func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if err := differs(got, want); err != nil {
		t.Errorf("%s %v", what, err)
	}
}
