//go:build !linux

package server

import "net/netip"

// tryBind finds nothing. Elsewhere, a socket that is only bound keeps others out.
func tryBind(netip.AddrPort) error { return nil }
