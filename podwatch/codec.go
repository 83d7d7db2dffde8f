package podwatch

import (
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"
)

// The fields of a [podsapi.WatchPodsEvent].
const (
	typeField protowire.Number = 1
	podField  protowire.Number = 2
)

var wireTypes = map[EventType]podsapi.EventType{
	Added:    podsapi.EventType_ADDED,
	Modified: podsapi.EventType_MODIFIED,
	Deleted:  podsapi.EventType_DELETED,
	Synced:   podsapi.EventType_INITIAL_SYNC_COMPLETE,
}

// wireEvent is a [podsapi.WatchPodsEvent] whose pod is never changed, and so need not be copied.
type wireEvent struct {
	eventType EventType
	pod       []byte
}

// codec is protobuf's, but lets all watchers send the one encoding of a pod.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(proto.Name)} }

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	event, ok := message.(*wireEvent)
	if !ok {
		return c.CodecV2.Marshal(message)
	}
	const longestHead = 16
	head := protowire.AppendTag(make([]byte, 0, longestHead), typeField, protowire.VarintType)
	head = protowire.AppendVarint(head, uint64(wireTypes[event.eventType]))
	if event.pod == nil {
		return mem.BufferSlice{mem.SliceBuffer(head)}, nil
	}
	head = protowire.AppendTag(head, podField, protowire.BytesType)
	head = protowire.AppendVarint(head, uint64(len(event.pod)))
	return mem.BufferSlice{mem.SliceBuffer(head), mem.SliceBuffer(event.pod)}, nil
}
