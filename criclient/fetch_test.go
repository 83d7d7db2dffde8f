package criclient

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestBatchSkipsNewerFieldsAndRefusesTruncation(t *testing.T) {
	text := func(b []byte, number protowire.Number, value string) []byte {
		return protowire.AppendString(protowire.AppendTag(b, number, protowire.BytesType), value)
	}
	b := text(text(nil, 1, "first"), 2, "a page token")
	b = protowire.AppendVarint(protowire.AppendTag(b, 3, protowire.VarintType), 300)
	b = text(text(b, 1, ""), 1, "last")

	var got []string
	visit := func(item []byte) error {
		got = append(got, string(item))
		return nil
	}
	if err := batch(b).each(visit); err != nil || !slices.Equal(got, []string{"first", "", "last"}) {
		t.Errorf("got %q, %v", got, err)
	}
	if err := batch(b[:len(b)-1]).each(visit); err == nil {
		t.Error("a truncated batch was accepted")
	}
}

// Whatever the protobuf library can decode, a batch decodes to the same items.
func FuzzBatch(f *testing.F) {
	for _, seed := range []string{"", "\n\x03\n\x01a\n\x00", "\n\x05\n", "\x08\x01", "\x13\n\x00\x14", "\x8a\x00\x00", "\n\xff\xff\xff\xff\x7f"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var got, want runtimeapi.ListImagesResponse
		err := batch(data).each(func(item []byte) error {
			image := new(runtimeapi.Image)
			got.Images = append(got.Images, image)
			return proto.Unmarshal(item, image)
		})
		if proto.Unmarshal(data, &want) != nil {
			return
		}
		if err != nil || !slices.EqualFunc(got.Images, want.Images, func(a, b *runtimeapi.Image) bool { return proto.Equal(a, b) }) {
			t.Errorf("got %v and %v, want %v", got.Images, err, want.Images)
		}
	})
}
