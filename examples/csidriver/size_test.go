package main

import (
	"math"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestChooseSize(t *testing.T) {
	for _, tc := range []struct {
		required, limit, want int64
		code                  codes.Code
	}{
		{want: defaultSize},
		{required: 1, want: sizeUnit},
		{required: sizeUnit + 1, want: 2 * sizeUnit},
		{limit: 3*sizeUnit + 1, want: 3 * sizeUnit},
		{required: maxSize, limit: math.MaxInt64, want: maxSize},
		{limit: 1, code: codes.OutOfRange},
		{required: sizeUnit + 1, limit: sizeUnit + 2, code: codes.OutOfRange},
		{required: math.MaxInt64, code: codes.OutOfRange},
		{required: -1, code: codes.InvalidArgument},
	} {
		got, err := chooseSize(&csi.CapacityRange{RequiredBytes: tc.required, LimitBytes: tc.limit})
		if got != tc.want || status.Code(err) != tc.code {
			t.Errorf("from %d to %d: got %d, %v; want %d, %s", tc.required, tc.limit, got, err, tc.want, tc.code)
		}
	}
}
