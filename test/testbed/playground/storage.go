package main

import "github.com/nodekit/nodekit/test/testbed"

const statefulSample = "examples/csidriver/statefulset.yaml"

// offerStorage gives the node's cluster a default StorageClass, on examples/csidriver.
func offerStorage(t terminal, node *testbed.Node) {
	driver := testbed.StartLoopDriver(t, node, "")
	driver.StartProvisioner(t)
	driver.StartResizer(t)
	node.Cluster.StartAttacher(t, testbed.LoopDriverName)
	node.WaitCSIDriver(t, testbed.LoopDriverName)

	class := testbed.LoopStorageClass("loop")
	class.Annotations = map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}
	testbed.Create(t, node.Cluster.Client.StorageV1().StorageClasses(), class)
}
