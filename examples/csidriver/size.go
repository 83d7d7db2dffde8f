package main

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// sizeUnit divides every volume's size, and is enough for an ext4 file system.
	sizeUnit    = 1 << 20
	defaultSize = 1 << 30
	maxSize     = 1 << 40
)

// chooseSize returns a size within the range, which may be nil.
func chooseSize(r *csi.CapacityRange) (int64, error) {
	required, limit := r.GetRequiredBytes(), r.GetLimitBytes()
	if required < 0 || limit < 0 {
		return 0, status.Error(codes.InvalidArgument, "capacity_range is negative")
	}
	if limit == 0 || limit > maxSize {
		limit = maxSize
	}
	limit -= limit % sizeUnit
	if limit == 0 || required > limit {
		return 0, status.Error(codes.OutOfRange, "a volume's size is a whole number of MiB, up to 1 TiB")
	}
	if required == 0 {
		return min(defaultSize, limit), nil
	}
	return (required + sizeUnit - 1) / sizeUnit * sizeUnit, nil
}

// fits reports whether a size is within the range, which may be nil.
func fits(size int64, r *csi.CapacityRange) bool {
	if size < r.GetRequiredBytes() {
		return false
	}
	return r.GetLimitBytes() == 0 || size <= r.GetLimitBytes()
}
