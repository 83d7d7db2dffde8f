//go:build !linux

package criclient

import "net"

func peerPID(net.Conn) int32 { return 0 }
