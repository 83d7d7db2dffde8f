package httpaction

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Address returns the "host:port" that an action names. An empty host is the pod.
func Address(host string, port intstr.IntOrString, container *v1.Container, podIP netip.Addr) (string, error) {
	number, err := portNumber(port, container)
	if err != nil {
		return "", err
	}
	if host == "" {
		// An empty host would reach the node instead.
		if !podIP.IsValid() {
			return "", errors.New("the pod has no IP address")
		}
		host = podIP.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}

func portNumber(port intstr.IntOrString, container *v1.Container) (int, error) {
	number := int(port.IntVal)
	if port.Type == intstr.String {
		named := func(p v1.ContainerPort) bool { return p.Name != "" && p.Name == port.StrVal }
		var err error
		if i := slices.IndexFunc(container.Ports, named); i >= 0 {
			number = int(container.Ports[i].ContainerPort)
		} else if number, err = strconv.Atoi(port.StrVal); err != nil {
			return 0, fmt.Errorf("container %q has no port named %q", container.Name, port.StrVal)
		}
	}
	if number < 1 || number > 65535 {
		return 0, fmt.Errorf("port %d is not between 1 and 65535", number)
	}
	return number, nil
}

// DialFunc opens a connection, like [net.Dialer.DialContext]. Nil dials directly.
type DialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// Closing says how a connection ends. Its value is SO_LINGER, in seconds.
type Closing int

const (
	// Reset leaves nothing in TIME_WAIT, at either end or in the connection
	// tracker. It suits an exchange that the server has already finished.
	Reset Closing = 0
	// Graceful suits a server that has yet to speak, and may treat a reset as a fault.
	Graceful Closing = 1
)

// Connect opens a short-lived TCP connection.
func (dial DialFunc) Connect(ctx context.Context, address string, closing Closing) (net.Conn, error) {
	if dial == nil {
		dial = (&net.Dialer{KeepAlive: -1}).DialContext
	}
	conn, err := dial(ctx, "tcp", address)
	if tcp, ok := conn.(*net.TCPConn); ok && err == nil {
		_ = tcp.SetLinger(int(closing)) // The connection works without.
	}
	return conn, err
}
