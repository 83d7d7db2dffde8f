//go:build !linux

package fsusage

import (
	"errors"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// Of fails.
func Of(string) (*statsapi.FsStats, error) { return nil, errors.ErrUnsupported }
