package wire

import (
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// Warm builds the codecs of the messages of a failure and a reform. Package proto
// would do that at their first use, which is a fifth of the time of a recovery.
var Warm = sync.OnceFunc(func() {
	for _, file := range []protoreflect.FileDescriptor{File_internal_wire_member_proto, File_internal_wire_membership_proto} {
		for i := range file.Messages().Len() {
			if kind, err := protoregistry.GlobalTypes.FindMessageByName(file.Messages().Get(i).FullName()); err == nil {
				proto.Size(kind.New().Interface())
			}
		}
	}
	proto.Size(&Envelope{Body: &Envelope_Fence{Fence: &Fence{}}})
	proto.Size(&Reply{Body: &Reply_Exit{Exit: &Exit{}}})
	proto.Size(&Visit{Body: &Visit_Breakage{Breakage: &Breakage{}}})
})
