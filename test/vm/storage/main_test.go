//go:build e2e

// Package storage has the tests of volumes that need a kernel of their own: iSCSI, multipath, NFS
// and quotas. They run in one emulated guest; see [testbed.MainInGuest].
package storage

import (
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.MainInGuest(m) }
