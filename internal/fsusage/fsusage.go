// Package fsusage says how full a file system is.
package fsusage

import (
	"io"
	"os"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// OfDevice describes a raw block device, of which only the capacity can be known.
func OfDevice(path string) (*statsapi.FsStats, error) {
	device, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	size, err := device.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	return &statsapi.FsStats{Time: metav1.Now(), CapacityBytes: new(uint64(size))}, nil
}
