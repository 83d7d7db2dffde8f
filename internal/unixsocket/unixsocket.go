// Package unixsocket opens the sockets of local APIs, whose only access control
// is the socket's mode.
package unixsocket

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/nodekit/nodekit/internal/writable"
)

// maxPath is what sockaddr_un holds on Linux, less the terminator.
const maxPath = 107

// Check returns an error for a path that [Listen] must not be given.
func Check(path string) error {
	if len(path) > maxPath {
		return fmt.Errorf("%q is longer than the %d bytes that a Unix socket allows", path, maxPath)
	}
	if path != "" && (path[0] == '@' || path[0] == 0) {
		return fmt.Errorf("%q is abstract, so anyone could open it", path)
	}
	return nil
}

// CheckListen returns why [Listen] would fail once nobody serves the path. It changes nothing.
func CheckListen(path string) error {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s is in the way of a socket", path)
	}
	return writable.Dir(filepath.Dir(path))
}

// Listen makes a socket for this user alone, in place of one that nobody serves.
func Listen(path string) (net.Listener, error) {
	// The directory keeps others out until the socket has its mode.
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if conn, err := net.Dial("unix", path); err == nil {
			conn.Close()
			return nil, fmt.Errorf("another program is serving %s", path)
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}
