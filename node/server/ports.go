package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"
)

// A port is one of the server's three.
type port struct {
	// settings names the fields that give it.
	settings string
	host     string
	number   int32
}

func portsOf(config *kubeletconfig.KubeletConfiguration) (secure, readOnly, healthz port) {
	host := cmp.Or(config.Address, "0.0.0.0")
	if ptr.Deref(config.EnableServer, true) {
		secure = port{"address and port", host, cmp.Or(config.Port, 10250)}
	}
	readOnly = port{"address and readOnlyPort", host, config.ReadOnlyPort}
	healthz = port{"healthzBindAddress and healthzPort", cmp.Or(config.HealthzBindAddress, "127.0.0.1"), ptr.Deref(config.HealthzPort, 10248)}
	return secure, readOnly, healthz
}

func (p port) isOn() bool { return p.number > 0 }

func (p port) address() string { return net.JoinHostPort(p.host, strconv.Itoa(int(p.number))) }

func (p port) overlaps(other port) bool {
	if p.number != other.number {
		return false
	}
	return p.host == other.host || net.ParseIP(p.host).IsUnspecified() || net.ParseIP(other.host).IsUnspecified()
}

// tryBind returns why the port could not be opened now. Only trying to open it would tell for a host's name.
func (p port) tryBind() error {
	address, err := netip.ParseAddrPort(p.address())
	if err != nil || address.Addr().Zone() != "" {
		return nil
	}
	if err := tryBind(address); err != nil {
		return fmt.Errorf("%s: %s: %w", p.settings, address, err)
	}
	return nil
}

// hostPorts returns the ports that Run opens on the host's network.
func (s *Server) hostPorts() []port {
	if s.opts.Listen != nil {
		return nil
	}
	secure, readOnly, healthz := portsOf(s.opts.Config)
	return slices.DeleteFunc([]port{secure, readOnly, healthz}, func(p port) bool { return !p.isOn() })
}

// CheckStart returns why [Server.Run] would fail even if no other program had its ports. It
// changes nothing, and takes no connection.
func (s *Server) CheckStart(context.Context) error {
	var errs []error
	secure, _, _ := portsOf(s.opts.Config)
	if selfSigned, ok := s.certificate.(*selfSignedCertificate); ok && secure.isOn() {
		if err := selfSigned.check(); err != nil {
			errs = append(errs, fmt.Errorf("serving certificate: %w", err))
		}
	}
	ports := s.hostPorts()
	for i, p := range ports {
		if other := slices.IndexFunc(ports[:i], p.overlaps); other >= 0 {
			errs = append(errs, fmt.Errorf("%s: %s is taken by %s", p.settings, p.address(), ports[other].settings))
		}
		if err := p.tryBind(); !errors.Is(err, syscall.EADDRINUSE) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// CheckPortsFree returns an error for each of the server's ports on which a program listens.
// It changes nothing, and takes no connection.
func (s *Server) CheckPortsFree() error {
	var errs []error
	for _, p := range s.hostPorts() {
		if err := p.tryBind(); errors.Is(err, syscall.EADDRINUSE) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
