package criclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// A listCall is one request for a list, in its two forms.
type listCall struct {
	conn                        *connection
	streamMethod, unaryMethod   string
	streamRequest, unaryRequest proto.Message
}

// fetch makes the call and passes each item to visit, still encoded and valid
// only until visit returns. It stops at visit's first error.
func (l listCall) fetch(ctx context.Context, visit func(item []byte) error) error {
	session := l.conn.session.Load()
	if _, lacking := session.unimplemented.Load(l.streamMethod); !lacking {
		started, err := l.stream(ctx, visit)
		if started || status.Code(err) != codes.Unimplemented {
			return err
		}
		session.unimplemented.Store(l.streamMethod, struct{}{})
	}
	var b batch
	if err := l.conn.grpc.Invoke(ctx, l.unaryMethod, l.unaryRequest, &b, withBatchCodec()); err != nil {
		return err
	}
	return b.each(visit)
}

// stream also reports whether any batch arrived.
func (l listCall) stream(ctx context.Context, visit func(item []byte) error) (started bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := l.conn.grpc.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, l.streamMethod, withBatchCodec())
	if err != nil {
		return false, err
	}
	// This also closes the sending side. EOF means that RecvMsg has the real error.
	if err := stream.SendMsg(l.streamRequest); err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	var b batch
	for ; ; started = true {
		if err := stream.RecvMsg(&b); errors.Is(err, io.EOF) {
			return started, nil
		} else if err != nil {
			return started, err
		}
		if err := b.each(visit); err != nil {
			return true, err
		}
	}
}

// A batch is a list response in wire form. Items are decoded as the reader
// reaches them, since decoded they take about twice the room.
type batch []byte

// itemsField is where each of CRI's twelve list responses keeps its items.
const itemsField protowire.Number = 1

func (b batch) each(visit func(item []byte) error) error {
	for len(b) > 0 {
		number, kind, size := protowire.ConsumeField(b)
		if size < 0 {
			// Not wrapped: a truncated field reads as an io error, which it is not.
			return fmt.Errorf("malformed response: %s", protowire.ParseError(size).Error())
		}
		if number == itemsField && kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(b)
			item, _ := protowire.ConsumeBytes(b[tagSize:])
			if err := visit(item); err != nil {
				return err
			}
		}
		b = b[size:]
	}
	return nil
}

// batchCodec encodes requests as usual, and copies responses into a *batch.
type batchCodec struct{ encoding.CodecV2 }

func withBatchCodec() grpc.CallOption {
	return grpc.ForceCodecV2(batchCodec{encoding.GetCodecV2(grpcproto.Name)})
}

func (batchCodec) Unmarshal(data mem.BufferSlice, v any) error {
	b, ok := v.(*batch)
	if !ok {
		return fmt.Errorf("cannot decode a list into %T", v)
	}
	*b = slices.Grow((*b)[:0], data.Len())[:data.Len()]
	data.CopyTo(*b)
	return nil
}
