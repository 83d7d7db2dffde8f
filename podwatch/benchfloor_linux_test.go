package podwatch_test

import (
	"bytes"
	"encoding/binary"
	"net"
	"sync"
	"testing"

	"golang.org/x/net/http2"

	"github.com/nodekit/nodekit/internal/unixsocket"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// serveBare is the least that any server must do: for a change, it writes a frame that was
// made beforehand to each connection in turn.
func serveBare(b *testing.B, socket string) func(int) {
	message := append(binary.BigEndian.AppendUint32([]byte{0}, podSize), make([]byte, podSize)...)
	var frame bytes.Buffer
	check.Must(b, http2.NewFramer(&frame, nil).WriteData(1, false, message))
	write := func(conn net.Conn) {
		if _, err := conn.Write(frame.Bytes()); err != nil {
			b.Error(err)
		}
	}

	listener, err := unixsocket.Listen(socket)
	check.Must(b, err)
	b.Cleanup(func() { listener.Close() })
	var conns []net.Conn
	var replaying sync.WaitGroup
	replaying.Go(func() {
		for range benchWatchers {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			b.Cleanup(func() { conn.Close() })
			conns = append(conns, conn)
			for range benchPods + 1 {
				write(conn)
			}
		}
	})
	return func(int) {
		replaying.Wait()
		for _, conn := range conns {
			write(conn)
		}
	}
}
