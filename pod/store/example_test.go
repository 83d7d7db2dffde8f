package store_test

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
)

// A manifest is removed and put straight back.
func Example() {
	pods := store.New(nodekit.SourceFile)
	pods.Subscribe(func(old, current *nodekit.PodSnapshot) {
		switch {
		case old == nil:
			fmt.Println("a life begins")
		case current == nil:
			fmt.Println("it is over")
		case current.Removed:
			fmt.Println("it should end")
		}
	})
	etcd := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "etcd", UID: "1"}}
	pods.Put(nodekit.SourceFile, etcd)
	pods.Remove(etcd.UID)
	pods.Put(nodekit.SourceFile, etcd)
	fmt.Println("its containers stop")
	pods.Forget(etcd.UID)
	// Output:
	// a life begins
	// it should end
	// its containers stop
	// it is over
	// a life begins
}
