package shutdown

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/godbus/dbus/v5"
)

const (
	logindName      = "org.freedesktop.login1"
	logindPath      = "/org/freedesktop/login1"
	logindInterface = "org.freedesktop.login1.Manager"
)

// bus is one connection to logind. Only nextAnnouncement blocks for longer than [callTimeout].
type bus interface {
	// maxDelay returns InhibitDelayMaxSec.
	maxDelay(ctx context.Context) (time.Duration, error)
	reloadLogind(ctx context.Context) error
	// inhibit returns a file that delays shutdowns until it is closed.
	inhibit(ctx context.Context) (*os.File, error)
	// isPreparing reports whether a shutdown has been announced.
	isPreparing(ctx context.Context) (bool, error)
	// nextAnnouncement returns true for a shutdown, and false for its cancellation. It misses
	// none since the connection was made.
	nextAnnouncement(ctx context.Context) (preparing bool, err error)
	close()
}

type systemBus struct {
	conn    *dbus.Conn
	signals chan *dbus.Signal
}

// dialSystemBus returns a connection that ends with ctx.
func dialSystemBus(ctx context.Context) (bus, error) {
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx), dbus.WithSignalHandler(dbus.NewSequentialSignalHandler()))
	if err != nil {
		return nil, err
	}
	b := &systemBus{conn, make(chan *dbus.Signal, 1)}
	conn.Signal(b.signals)
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = conn.AddMatchSignalContext(ctx, dbus.WithMatchSender(logindName), dbus.WithMatchObjectPath(logindPath),
		dbus.WithMatchInterface(logindInterface), dbus.WithMatchMember("PrepareForShutdown"))
	if err != nil {
		b.close()
		return nil, err
	}
	return b, nil
}

func (b *systemBus) close() { b.conn.Close() }

func call(ctx context.Context, object dbus.BusObject, method string, args ...any) *dbus.Call {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return object.CallWithContext(ctx, method, 0, args...)
}

func (b *systemBus) logind() dbus.BusObject { return b.conn.Object(logindName, logindPath) }

func (b *systemBus) property(ctx context.Context, name string) *dbus.Call {
	return call(ctx, b.logind(), "org.freedesktop.DBus.Properties.Get", logindInterface, name)
}

func (b *systemBus) maxDelay(ctx context.Context) (time.Duration, error) {
	const year = 365 * 24 * time.Hour // The setting may be "infinity".
	var microseconds uint64
	err := b.property(ctx, "InhibitDelayMaxUSec").Store(&microseconds)
	return time.Duration(min(microseconds, uint64(year/time.Microsecond))) * time.Microsecond, err
}

func (b *systemBus) isPreparing(ctx context.Context) (preparing bool, err error) {
	err = b.property(ctx, "PreparingForShutdown").Store(&preparing)
	return preparing, err
}

func (b *systemBus) reloadLogind(ctx context.Context) error {
	systemd := b.conn.Object("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
	return call(ctx, systemd, "org.freedesktop.systemd1.Manager.KillUnit", "systemd-logind.service", "all", int32(syscall.SIGHUP)).Err
}

func (b *systemBus) inhibit(ctx context.Context) (*os.File, error) {
	// Operators and tools look for the kubelet's name in systemd-inhibit's list.
	var fd dbus.UnixFD
	err := call(ctx, b.logind(), logindInterface+".Inhibit", "shutdown", "kubelet", "Kubelet needs time to handle node shutdown", "delay").Store(&fd)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "logind's lock"), nil
}

func (b *systemBus) nextAnnouncement(ctx context.Context) (preparing bool, err error) {
	for signal := range b.signals { // It is closed with the connection.
		if signal.Name != logindInterface+".PrepareForShutdown" || dbus.Store(signal.Body, &preparing) != nil {
			continue
		}
		// Any user may address such a signal to this connection, and the match does not filter those.
		var logind string
		if err := call(ctx, b.conn.BusObject(), "org.freedesktop.DBus.GetNameOwner", logindName).Store(&logind); err != nil {
			return false, err
		}
		if signal.Sender == logind {
			return preparing, nil
		}
	}
	return false, errors.New("the system bus has gone")
}
