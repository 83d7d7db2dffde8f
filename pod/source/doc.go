// Package source fills a store with the pods that a node should run: those
// that the API server has bound to it, and static pods from manifest files.
//
//	pods := store.New(nodekit.SourceAPI, nodekit.SourceFile)
//	sources, err := source.New(nodeName, pods, source.Options{
//		Client: clientset.CoreV1(), ManifestPath: "/etc/kubernetes/manifests", RootDir: "/var/lib/kubelet",
//	})
//	go sources.Run(ctx)
//
// The two halves are independent. Static pods start, change and end while the
// API server is away, which is what lets the API server be one of them. Each watch of
// that server follows a list of its own, so a restore of etcd from a backup is noticed.
//
// # Manifests
//
// A manifest is one v1 Pod in YAML or JSON, of at most 10 MiB. It gets the API
// server's defaults and is validated. It may not refer to other API objects,
// such as Secrets. Unknown fields and repeated keys are reported, and ignored
// as the API server ignores them. The pod is named
// <name>-<node>. Unless the manifest sets a UID, the UID is a hash of its data and
// the node's name: any change makes a new pod, but comments, layout, encoding
// and the file's name don't count. [Takeover] makes one exception.
//
// Every file of the directory is a manifest, whatever its extension, but for
// hidden files and those named as backups or swap files (pod.yaml~, #pod.yaml#,
// pod.yaml.bak and the like). Symbolic links are followed; subdirectories aren't.
//
// A slip with a file never costs a running pod:
//
//   - While a file is unreadable or invalid, its last good content stays in force.
//     With [Options.RootDir], that holds across restarts.
//   - A change counts once the file has been still for a quarter of a second and
//     no process has it open for writing.
//   - What looks like the first part of the old content must be still for ten
//     seconds, and is refused if it breaks off within a line.
//   - If two files name one pod, the file that had it first keeps it. If both
//     are new, the one with the shorter name gets it.
//   - An editor may rename the file to a backup and write it anew. A file that is
//     deleted or moved away and then put back does restart its pod.
//   - The whole directory may be replaced, or be missing for 20 seconds.
//
// # Mirror pods
//
// Each static pod in the store, whichever source put it there, gets a mirror in
// the API server, which becomes the APICopy of its snapshot. A mirror is never
// run. It is replaced if it is deleted or out of date, and deleted when the store
// forgets the pod. Mirrors left by an earlier agent are in the store by the time
// that both halves have synced; those of no pod are deleted only after that.
package source
