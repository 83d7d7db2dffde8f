package draplugin

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/draplugin/inventory/apiv1"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// scriptedInventory sends whatever it is given, and breaks its stream for a nil.
type scriptedInventory struct {
	apiv1.UnimplementedInventoryServer
	pools chan *apiv1.Pool
}

func (s scriptedInventory) ListAndWatchResources(_ *apiv1.ListAndWatchResourcesRequest, stream apiv1.Inventory_ListAndWatchResourcesServer) error {
	for {
		select {
		case pool := <-s.pools:
			if pool == nil {
				return errors.New("broken")
			}
			if err := stream.Send(&inventoryMessage{Pools: []*apiv1.Pool{pool}}); err != nil {
				return err
			}
		case <-stream.Context().Done():
			return nil
		}
	}
}

func TestBrokenStreamsAndBadInventoriesChangeNothing(t *testing.T) {
	r, pools := newRig(t), make(chan *apiv1.Pool)
	r.serve("dra.sock", func(s grpc.ServiceRegistrar) { apiv1.RegisterInventoryServer(s, scriptedInventory{pools: pools}) })
	r.register("dra.sock", 0)
	pools <- &apiv1.Pool{Name: "first"}
	r.expect("arrived", "published first")

	pools <- nil
	pools <- &apiv1.Pool{Name: "second"}
	r.expect("published second")

	pools <- &apiv1.Pool{Name: "invalid"}
	r.expect("InvalidDeviceInventory: Refused the inventory of DRA driver gpu.test: a bad device")
	pools <- &apiv1.Pool{Name: "invalid"} // It is reported once.
	pools <- &apiv1.Pool{Name: "garbled", Slices: [][]byte{{0xff}}}
	r.expect(`pool "garbled", slice 0: not a ResourceSliceSpec`)
	pools <- &apiv1.Pool{Name: "large", Slices: [][]byte{make([]byte, inventory.MaxBytes)}}
	r.expect("the inventory is too large")
}

func TestInventoryOnASiblingSocket(t *testing.T) {
	r := newRig(t)
	r.serve("dra.sock", func(grpc.ServiceRegistrar) {})
	stop, err := r.inventoryOf("first").ServeBeside(r.path("dra.sock"))
	check.Must(t, err)
	r.register("dra.sock", 0)
	r.expect("arrived", "published first")

	stop()
	stop, err = r.inventoryOf("second").ServeBeside(r.path("dra.sock"))
	check.Must(t, err)
	defer stop()
	r.expect("published second")
}

func TestDriverWithoutTheServiceIsAskedOnce(t *testing.T) {
	r := newRig(t)
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: r.path("dra.inv")})
	check.Must(t, err)
	stale.SetUnlinkOnClose(false)
	stale.Close()
	var asked atomic.Int32
	serve := func() func() {
		return r.serve("dra.sock", func(grpc.ServiceRegistrar) {}, grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
			asked.Add(1)
			return status.Error(codes.Unimplemented, "no")
		}))
	}
	stop := serve()
	r.register("dra.sock", 0)
	r.expect("arrived", "ceded")
	stop()
	r.expect("departed")
	serve()
	r.expect("arrived", "ceded")
	if n := asked.Load(); n != 1 {
		t.Errorf("it was asked %d times", n)
	}
}

func TestRefusedPublicationIsRepeatedUntilAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		latest := make(chan *inventoryMessage, 1)
		var calls atomic.Int32
		go publishEach(t.Context(), latest, func(context.Context, *inventoryMessage) error {
			if calls.Add(1) < 3 {
				return errors.New("denied by a policy")
			}
			return nil
		})
		latest <- &inventoryMessage{}
		time.Sleep(time.Hour)
		if calls.Load() != 3 {
			t.Errorf("it was published %d times, want 3", calls.Load())
		}
	})
}

func TestStuckPublicationGivesWayOnlyToALaterOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		latest := make(chan *inventoryMessage, 1)
		var calls, cancelled atomic.Int32
		go publishEach(t.Context(), latest, func(ctx context.Context, _ *inventoryMessage) error {
			calls.Add(1)
			<-ctx.Done()
			cancelled.Add(1)
			return ctx.Err()
		})
		for want := range int32(2) {
			latest <- &inventoryMessage{}
			time.Sleep(time.Hour + time.Second)
			if calls.Load() != want+1 || cancelled.Load() != want {
				t.Fatalf("after %d messages, %d of %d calls were cancelled", want+1, cancelled.Load(), calls.Load())
			}
		}
	})
}
