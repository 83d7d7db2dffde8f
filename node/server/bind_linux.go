package server

import (
	"cmp"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"
)

// tryBind binds a socket as [net.Listen] does, and closes it. Since it never listens, it
// neither takes a connection nor keeps out a server that is starting.
func tryBind(address netip.AddrPort) error {
	ip, port := address.Addr().Unmap(), int(address.Port())
	if ip.IsUnspecified() {
		// Listen takes both families then, if the kernel has them.
		err6 := bindAndClose(unix.AF_INET6, &unix.SockaddrInet6{Port: port})
		if errors.Is(err6, unix.EAFNOSUPPORT) {
			err6 = nil
		}
		return cmp.Or(bindAndClose(unix.AF_INET, &unix.SockaddrInet4{Port: port}), err6)
	}
	if ip.Is4() {
		return bindAndClose(unix.AF_INET, &unix.SockaddrInet4{Port: port, Addr: ip.As4()})
	}
	return bindAndClose(unix.AF_INET6, &unix.SockaddrInet6{Port: port, Addr: ip.As16()})
}

func bindAndClose(family int, address unix.Sockaddr) error {
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
		return err
	}
	return unix.Bind(fd, address)
}
