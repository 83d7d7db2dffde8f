package main

import (
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const fsType = "ext4"

// checkCapabilities returns InvalidArgument unless a volume can be used in all the given ways.
func checkCapabilities(capabilities ...*csi.VolumeCapability) error {
	for _, c := range capabilities {
		if c.GetAccessType() == nil {
			return missing("a volume capability with an access type")
		}
		if asked := c.GetMount().GetFsType(); asked != "" && asked != fsType {
			return status.Errorf(codes.InvalidArgument, "the file system must be %s, not %q", fsType, asked)
		}
		switch mode := c.GetAccessMode().GetMode(); mode {
		case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:
		default:
			return status.Errorf(codes.InvalidArgument, "access mode %s is not supported", mode)
		}
	}
	return nil
}

// forbidsWriting reports whether a capability does, by its access mode or by a mount flag.
func forbidsWriting(c *csi.VolumeCapability) bool {
	if c.GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY {
		return true
	}
	return slices.Contains(c.GetMount().GetMountFlags(), "ro")
}
