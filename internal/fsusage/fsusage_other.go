//go:build !linux

package fsusage

import (
	"errors"
	"io/fs"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// Of fails.
func Of(string) (*statsapi.FsStats, error) { return nil, errors.ErrUnsupported }

// Allocated returns the file's length.
func Allocated(info fs.FileInfo) uint64 { return uint64(info.Size()) }
