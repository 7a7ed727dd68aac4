; What lanes do together, and TVM cannot say: its own barrier has no fences, and it has no
; butterfly shuffle.

define linkonce_odr i32 @autosched_sync_shared() convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}

define linkonce_odr i32 @autosched_sync_warp() convergent {
  fence syncscope("wavefront") release
  call void @llvm.amdgcn.wave.barrier()
  fence syncscope("wavefront") acquire
  ret i32 0
}

define linkonce_odr i32 @autosched_across(i32 %value, i32 %distance) convergent {
  %low = call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)
  %lane = call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, i32 %low)
  %other = xor i32 %lane, %distance
  %byte = shl i32 %other, 2
  %theirs = call i32 @llvm.amdgcn.ds.bpermute(i32 %byte, i32 %value)
  ret i32 %theirs
}

; The value, about which LLVM may assume nothing: one that the lanes share, and a lane's own.
define linkonce_odr i32 @autosched_hidden_count(i32 %value) {
  %same = call i32 asm "", "=s,0"(i32 %value) memory(none) nounwind willreturn
  ret i32 %same
}

define linkonce_odr i32 @autosched_hidden(i32 %value) {
  %same = call i32 asm sideeffect "", "=v,0"(i32 %value)
  ret i32 %same
}

; The value must have been computed by now.
define linkonce_odr i32 @autosched_needed(i32 %value) {
  call void asm sideeffect "", "v"(i32 %value)
  ret i32 0
}

; Nothing may be moved across it.
define linkonce_odr i32 @autosched_in_order() convergent {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}

declare void @llvm.amdgcn.sched.barrier(i32)
declare void @llvm.amdgcn.s.barrier()
declare void @llvm.amdgcn.wave.barrier()
declare i32 @llvm.amdgcn.mbcnt.lo(i32, i32)
declare i32 @llvm.amdgcn.mbcnt.hi(i32, i32)
declare i32 @llvm.amdgcn.ds.bpermute(i32, i32)
