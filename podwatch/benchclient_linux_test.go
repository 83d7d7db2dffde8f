package podwatch_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"
)

// watchWithLibrary is the client that a program would have.
func watchWithLibrary(ctx context.Context, b *testing.B, socket string, received func()) {
	stream, err := dial(b, socket).WatchPods(ctx, &podsapi.WatchPodsRequest{})
	for err == nil {
		if _, err = stream.Recv(); err == nil {
			received()
		}
	}
	if ctx.Err() == nil {
		panic(err)
	}
}

// watchBare only reads the messages, so that a thousand of it leave CPU time for the server.
func watchBare(ctx context.Context, _ *testing.B, socket string, received func()) {
	conn, err := net.Dial("unix", socket)
	if err != nil {
		panic(err)
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	stream := &bareStream{framer: http2.NewFramer(conn, bufio.NewReader(conn))}
	stream.framer.SetReuseFrames()
	err = stream.call(conn)
	// A message follows a flag and its length.
	prefix := make([]byte, 5)
	for err == nil {
		if _, err = io.ReadFull(stream, prefix); err != nil {
			break
		}
		if err = stream.skip(int(binary.BigEndian.Uint32(prefix[1:]))); err == nil {
			received()
		}
	}
	if ctx.Err() == nil {
		panic(err)
	}
}

// bareStream is the only stream of an HTTP/2 connection, with windows that never fill.
type bareStream struct {
	framer *http2.Framer
	unread []byte
}

func (s *bareStream) call(conn net.Conn) error {
	var headers bytes.Buffer
	encoder := hpack.NewEncoder(&headers)
	for _, field := range []hpack.HeaderField{
		{Name: ":method", Value: "POST"}, {Name: ":scheme", Value: "http"}, {Name: ":authority", Value: "localhost"},
		{Name: ":path", Value: podsapi.Pods_WatchPods_FullMethodName}, {Name: "content-type", Value: "application/grpc"},
	} {
		if err := encoder.WriteField(field); err != nil {
			return err
		}
	}
	const id, window = 1, math.MaxInt32 / 2
	_, err := io.WriteString(conn, http2.ClientPreface)
	return errors.Join(err,
		s.framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: window}),
		s.framer.WriteWindowUpdate(0, window),
		s.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: headers.Bytes(), EndHeaders: true}),
		s.framer.WriteData(id, true, make([]byte, 5)), // An empty request.
	)
}

// take returns the next of the stream's bytes, at most that many.
func (s *bareStream) take(most int) ([]byte, error) {
	for len(s.unread) == 0 {
		frame, err := s.framer.ReadFrame()
		if err != nil {
			return nil, err
		}
		if data, ok := frame.(*http2.DataFrame); ok {
			s.unread = data.Data()
		}
	}
	taken := s.unread[:min(most, len(s.unread))]
	s.unread = s.unread[len(taken):]
	return taken, nil
}

func (s *bareStream) Read(into []byte) (int, error) {
	taken, err := s.take(len(into))
	return copy(into, taken), err
}

func (s *bareStream) skip(count int) error {
	for count > 0 {
		taken, err := s.take(count)
		if err != nil {
			return err
		}
		count -= len(taken)
	}
	return nil
}
